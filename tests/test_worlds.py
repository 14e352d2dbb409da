"""The gridworld and PocMan."""

import numpy as np
import pytest

import torchwfa
from torchwfa import Simulator, gridworld, pocman
from torchwfa.envs.gridworld import MAZES, _reachable

NORTH, EAST, SOUTH, WEST = range(4)


def test_a_corridor_by_hand():
    maze = gridworld("S.G")
    assert maze.start.tolist() == [1, 0, 0]
    assert maze.T[1, EAST] == pytest.approx([0.2 / 3, 0.4 / 3, 0.8])
    assert maze.T[2, WEST].tolist() == [1, 0, 0]
    assert maze.O[:, 0].argmax(axis=1).tolist() == [3, 2, 3]
    assert maze.R[:, EAST] == pytest.approx([0, 0.8, 0])


@pytest.mark.parametrize("text", ["\n  S.\r\n  #g  \r\n\r\n", "####\n#S.#\n##G#\n####"])
def test_margins_and_an_outer_wall_make_no_difference(text):
    assert gridworld(text).T == pytest.approx(gridworld("S.\n#G").T)


def test_without_a_start_any_floor_is_one():
    assert gridworld(".G.").start.tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("name", MAZES)
def test_each_built_in_maze_has_one_start_and_one_goal(name):
    assert (gridworld(name).start.max(), MAZES[name].count("G")) == (1, 1)


def test_a_maze_is_learned_nearly_as_well_as_it_is_solved():
    maze = gridworld()
    best = torchwfa.evaluate(torchwfa.solve(maze, seconds=1), maze)
    learned = torchwfa.evaluate(torchwfa.fit(torchwfa.sample(maze, 40_000)), maze)
    assert (learned.mean - best.random) / (best.mean - best.random) > 0.9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S..\n..\n..G", "ragged: line 2 has 2 cells, but the first has 3"),
        ("\nS..\n...", "no goal on lines 2 to 3"),
        ("S.\n.x", "'X' on line 2"),
        ("S.\n##\n.G", "no start can reach the goal on line 3"),
        ("G", "no start can reach"),
        (" \n", "empty"),
        ("G" + "." * 3000, "past the limit"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_map_names_its_fault(text, message):
    with pytest.raises(ValueError, match=message):
        gridworld(text)


def staged(player, ghosts=((0, 16),) * 4, food=((18, 0),), sparse=False, size=1):
    """Games with everything put in place, by (row, column)."""
    world = pocman(sparse)
    games, cell = world._begin(size, np.random.default_rng(0), False), world.grid.places.tolist().index
    games.player[:], games.ghosts[:] = cell(list(player)), [cell(list(ghost)) for ghost in ghosts]
    games.food[:] = False
    games.food[:, [cell(list(place)) for place in food]] = True
    return games


def sensed(games):
    return {name for name, bit in zip(games.world.sensors, games._observe()[0], strict=True) if bit}


def outcome(games, action):
    _, reward, ended = games.step(np.array([action]))
    return reward.item(), ended.item()


def test_the_maze_is_17_by_19_and_connected():
    grid = pocman().grid
    assert (grid.places.max(axis=0) + 1).tolist() == [19, 17]
    assert len(_reachable(grid, grid.cells("P"))) == len(grid.places)
    assert (len(pocman().sensors), len(pocman(sparse=True).sensors)) == (10, 9)


def test_senses():
    assert sensed(staged((12, 8))) == {"wall_south"}
    assert sensed(staged((0, 0))) == {"wall_north", "wall_west", "ghost_east"}
    behind_a_wall = staged((12, 8), ghosts=[(14, 8)] * 4, food=[(11, 8)])
    assert sensed(behind_a_wall) == {"wall_south", "heard", "smelled"}


@pytest.mark.parametrize(("sparse", "wall", "food", "death"), [(False, -25, 10, -100), (True, -10, 100, -50)])
def test_rewards(sparse, wall, food, death):
    games = staged((12, 8), food=[(12, 9), (12, 10)], sparse=sparse)
    assert outcome(games, SOUTH) == (wall - 1, False)
    assert outcome(games, EAST) == (food - 1, False)
    assert [outcome(games, WEST), outcome(games, EAST)] == [(-1, False)] * 2
    assert outcome(games, EAST) == (food + 999, True)
    assert outcome(staged((12, 8), ghosts=[(12, 9)] * 4, sparse=sparse), EAST) == (death - 1, True)


@pytest.mark.parametrize(("waited", "expected"), [(13, (99, False)), (14, (-101, True))])
def test_a_pill_lasts_15_steps(waited, expected):
    games = staged((2, 1))
    beside, far = games.player.item(), games.ghosts.copy()
    for _ in range(1 + waited):
        outcome(games, WEST)
        games.ghosts = far.copy()
    games.ghosts[:] = beside
    assert outcome(games, EAST) == expected


def test_a_near_ghost_chases_three_times_in_four():
    games = staged((0, 0), ghosts=[(0, 3)] * 4, size=5000)
    games.headings[:] = EAST  # so that only a chase turns it round
    games.step(np.full(5000, NORTH))
    assert (games.world.grid.places[games.ghosts, 1] == 2).mean() == pytest.approx(0.75, abs=0.015)


def test_food():
    full, sparse = (pocman(own)._begin(500, np.random.default_rng(0), False) for own in (False, True))
    assert full.food[:, full.world.grid.cells(".")].mean() == pytest.approx(0.5, abs=0.01)
    assert set(sparse.food.sum(axis=1)) == {7}
    assert len(np.unique(sparse.food, axis=0)) == 500


def test_an_ended_episode_shows_nothing_and_pays_nothing():
    simulator, ended = Simulator(pocman()), np.zeros(200, dtype=bool)
    simulator.reset(200)
    for _ in range(60):
        step = simulator.step(np.full(200, NORTH))
        assert (step.observation[ended] == -1).all()
        assert step.terminated[ended].all()
        assert not step.reward[ended].any()
        ended = step.terminated
    assert ended.any()


def test_a_sample_ends_its_episodes_at_a_death():
    data = torchwfa.sample(pocman(), 5000)
    assert (data.num_steps, data.observation.shape[1], data.first_observation.min()) == (5000, 10, 0)
    assert np.array_equal(np.flatnonzero(data.reward < -80), (data.lengths.cumsum() - 1)[data.terminated])
