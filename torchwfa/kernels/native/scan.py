"""The scan's forward and backward passes. `kernels.cpu` allocates their arguments, and gives the shapes."""

from collections.abc import Iterator

from torchwfa.kernels.native.language import (
    DOUBLE,
    INDEX,
    Array,
    Value,
    Variable,
    as_value,
    least,
    loop,
    on_stack,
    when,
    where,
)
from torchwfa.kernels.native.launch import underflowed
from torchwfa.kernels.native.product import add_outer, multiply
from torchwfa.kernels.native.schedules import GROUP, Member, Queues, Turns

# The backward pass is linear, but for a correction that stops its rounding errors from adding up.
_STEPS_BETWEEN_CORRECTIONS = 64


def forward(
    worker: Value, workers: Value, batch: Value, time: Value,
    beta: Array, B: Array, gains: Array | None, x: Array, rows: Array, lengths: Array,
    last: Array, log_scale: Array, states: Array | None, norms: Array, heads: Array | None, scratch: Array,
    *, k: int,
) -> Value:  # fmt: skip
    """Returns whether anything underflowed."""
    order = Turns(B, k) if heads is None else Queues(heads[worker], scratch[worker], k)
    strings, clock, ends = (on_stack(INDEX, order.WAVE) for _ in range(3))
    pending = on_stack(DOUBLE, order.WAVE)  # the product of the norms whose logarithm is not yet taken
    if states is not None:
        states, norms = states.strided(states.strides[0], k, 1), norms.strided(norms.strides[0], 1)

    def arrive(n: Member, t: Value, unscaled: Value) -> None:
        b, norm, before = strings[n], abs(unscaled).sum(), pending[n]
        pending[n], divisor = before * norm, Variable(norm)
        with when(~((pending[n] > 1e-200) & (pending[n] < 1e200)), likely=False):
            divisor.set(where(norm == 0, 1, norm))
            log_scale[b], pending[n] = log_scale[b] + before.log() + divisor.to(DOUBLE).log(), 1
        state = unscaled / divisor
        order.current[n].put(state, k)
        if states is not None:
            states[b, t].put(state, k)
            norms[b, t] = norm
            if heads is not None:
                states[b, t + 1].prefetch(k)
        clock[n] = t
        with when(t < ends[n], likely=True):
            order.wait(n, x[b, t].to(INDEX))

    for size in _waves(worker, workers, batch, order, strings):
        for n in order.members(size):
            log_scale[strings[n]], pending[n], ends[n] = 0, 1, lengths[strings[n]]
            arrive(n, as_value(0, INDEX), beta[strings[n]].vector(k))
        for n, moved in order.products(B.strided(k * k, k, 1)):
            gained = moved if gains is None else moved * gains[rows[strings[n], clock[n]]].vector(k)
            arrive(n, clock[n] + 1, gained)
        for n in order.members(size):
            b, state = strings[n], order.current[n].vector(k)
            last[b].put(state, k)
            log_scale[b] += pending[n].log()
            if states is not None:
                for t in loop(ends[n] + 1, time + 1):
                    states[b, t].put(state, k)
                    norms[b, t] = 1
    return underflowed()


def tally(worker: Value, workers: Value, batch: Value, x: Array, lengths: Array, counts: Array) -> None:
    """counts [workers, symbols]: how often each worker's strings read each symbol."""
    own = counts[worker].strided(1)
    for b in loop(worker, batch, workers):
        for t in loop(0, lengths[b]):
            symbol = x[b, t].to(INDEX)
            own[symbol] += 1


def place(_: Value, __: Value, owners: Value, symbols: Value, counts: Array, bounds: Array) -> None:
    """Give the steps slots, by symbol and then by owner. Each count, and each bound, becomes a first slot."""
    total = Variable(0)
    for symbol in loop(0, symbols):
        bounds[symbol] = total
        for owner in loop(0, owners):
            count, counts[owner, symbol] = counts[owner, symbol], total
            total.set(total + count)
    bounds[symbols] = total


def transpose(worker: Value, workers: Value, symbols: Value, B: Array, transposed: Array, *, k: int) -> None:
    source, target = B.strided(k * k, k, 1), transposed.strided(k * k, k, 1)
    block = on_stack(B.element, 64).strided(8, 1)
    for symbol in loop(worker, symbols, workers):
        for i in loop(0, k, 8):
            for j in loop(0, k, 8):
                for n in range(8):
                    block[n].put(source.at(symbol, i + n, j).vector(8), 8)
                cells = block.vector(64)
                for n in range(8):
                    target.at(symbol, j + n, i).put(cells.pick(range(n, 64, 8)), 8)


def backward(
    worker: Value, workers: Value, batch: Value, time: Value, symbols: Value,
    grad_states: Array, grad_log_scale: Array, B_transposed: Array, gains: Array | None,
    x: Array, rows: Array, lengths: Array, states: Array, norms: Array,
    grad_beta: Array, grad_log_gains: Array, grad_B: Array, deltas: Array, sources: Array, next_slots: Array,
    heads: Array | None, scratch: Array, *, k: int, every_step: bool,
) -> None:  # fmt: skip
    """Without grad_B [workers · symbols, k, k], that is left to `outer_products`: each step's gradient of
    state · B goes to `deltas`, sorted by symbol, and the number of its state to `sources`.
    """
    order = Turns(states, k) if heads is None else Queues(heads[worker], scratch[worker], k)
    strings, clock, due = (on_stack(INDEX, order.WAVE) for _ in range(3))
    grad_log_norm = on_stack(DOUBLE, order.WAVE)
    states, norms = states.strided((time + 1) * k, k, 1), norms.strided(time + 1, 1)

    def arrive(n: Member, t: Value, incoming: Value) -> None:
        b, grad = strings[n], Variable(incoming)
        norm = norms[b, t]
        if every_step:
            grad.set(grad + grad_states[b, t].vector(k))
            grad_log_norm[n] += grad_log_scale[b, t]
        with when(norm != 0, likely=True):
            with when(t <= due[n], likely=every_step):
                # Through s = u / |u|₁ and log |u|₁.
                state = states[b, t].vector(k)
                along = (grad_log_norm[n] - (grad * state).sum()).to(state.ir.type)
                grad.set(where(state == 0, grad, grad + where(state < 0, along * -1, along)))
                due[n] = t - (1 if every_step else _STEPS_BETWEEN_CORRECTIONS)
            grad.set(grad / norm)
        order.current[n].put(grad, k)
        clock[n] = t
        with when(t > 0, likely=True):
            if gains is not None:
                row = rows[b, t - 1]
                total = grad_log_gains[worker, row]
                total.put(total.vector(k) + grad * norm * states[b, t].vector(k), k)
                order.current[n].put(grad * gains[row].vector(k), k)
            order.wait(n, x[b, t - 1].to(INDEX))

    def credit(n: Member, symbol: Value) -> None:
        b, t, delta = strings[n], clock[n] - 1, order.current[n].vector(k)
        if grad_B is not None:
            add_outer(grad_B.strided(k * k, k, 1)[worker * symbols + symbol], states[b, t], delta, k)
        else:
            slot, sorted_deltas = next_slots[worker, symbol], deltas.strided(k, 1)
            sorted_deltas[slot].put(delta, k)
            sources[slot], next_slots[worker, symbol] = b * (time + 1) + t, slot + 1
            sorted_deltas[slot + 4].prefetch(k)

    for size in _waves(worker, workers, batch, order, strings):
        for n in order.members(size):
            b = strings[n]
            grad, grad_log_norm[n], due[n] = Variable(as_value(0, states.vector(k).ir.type)), 0, lengths[b]
            # Padding repeats the last state.
            for t in loop(lengths[b] + 1, time + 1) if every_step else [0]:
                grad.set(grad + grad_states[b, t].vector(k))
                grad_log_norm[n] += grad_log_scale[b, t]
            arrive(n, lengths[b], grad)
        for n, moved in order.products(B_transposed.strided(k * k, k, 1), credit):
            arrive(n, clock[n] - 1, moved)
        for n in order.members(size):
            grad_beta[strings[n]].put(order.current[n].vector(k), k)


def outer_products(
    worker: Value, workers: Value, symbols: Value, bounds: Array, states: Array, deltas: Array,
    sources: Array, grad_B: Array, spares: Array, cuts: Array, scratch: Array, *, k: int,
) -> None:  # fmt: skip
    """grad_B[σ] += Σ state ⊗ delta over the slots from bounds[σ] to bounds[σ + 1].

    Workers get equal numbers of slots. One that starts inside a symbol adds that part to spares[worker],
    and writes the symbol in cuts[worker].
    """
    states, deltas, gathered = states.strided(k, 1), deltas.strided(k, 1), scratch[worker].strided(k, 1)
    low, high = (bounds[symbols] * share // workers for share in (worker, worker + 1))
    for symbol in loop(0, symbols):
        cut, stop = bounds[symbol] < low, least(high, bounds[symbol + 1])
        target = grad_B[symbol].unless(cut, spares[worker]).strided(k, 1)
        with when(cut):
            cuts[worker] = symbol
        for first in loop(where(cut, low, bounds[symbol]), stop, GROUP):
            count = least(GROUP, stop - first)
            for i in loop(0, count):
                gathered[i].put(states[sources[first + i]].vector(k), k)
                states[sources[least(first + i + GROUP, high - 1)]].prefetch(k)
            multiply(target, gathered.strided(1, k), deltas.at(first), k, count, k, add=True)


def _waves(
    worker: Value, workers: Value, batch: Value, order: Turns | Queues, strings: Array
) -> Iterator[Value]:
    """Fills `strings`, and gives their number. They are dealt in turn, as a batch may be sorted by length."""
    for first in loop(worker, batch, workers * order.WAVE):
        size = least(order.WAVE, (batch - first + workers - 1) // workers)
        for n in order.members(size):
            strings[n] = first + n * workers
        yield size
