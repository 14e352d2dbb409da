"""Run the JSON exports without torchwfa: copy a class, or port it. docs/exports.md has the keys.

policy = Tracker(json.load(file))
action = policy.begin(readings)
action = policy.step(next_readings)
"""

from math import asinh, exp, log


def missing(reading, limits):
    if reading in (None, "") or reading != reading:  # NaN
        return True
    return limits is not None and not limits[0] <= float(reading) <= limits[1]


def column(sensors, readings):
    """What the tables are indexed by. A reading on an edge belongs to the bin above it."""
    index = 0
    for sensor, reading in zip(sensors, readings, strict=True):
        names, edges = sensor["readings"], sensor.get("midpoints", sensor["edges"])
        if missing(reading, sensor.get("limits")):
            digit = len(names)
        elif edges is not None:
            digit = sum(edge <= float(reading) for edge in edges)
        else:
            digit = names.index(str(reading))
        index = index * (len(names) + 1) + digit
    return index


class Controller:
    """For controller.json."""

    def __init__(self, policy):  # json.load(...)
        self.policy = policy

    def begin(self, readings):
        self.next = self.policy["start"]
        return self.step(readings)

    def step(self, readings):
        node = self.policy["nodes"][self.next[column(self.policy["sensors"], readings)]]
        self.next = node["next"]
        return self.policy["actions"][node["action"]]


def dot(left, right):
    return sum(x * y for x, y in zip(left, right, strict=True))


class Tracker:
    """For tracker.json."""

    def __init__(self, policy):
        self.policy = policy

    def begin(self, readings, mask=None):
        self.taken, self.mask = [], mask
        return self.choose([self.policy["start"]], -1, readings)

    def step(self, readings, taken=None, mask=None):  # taken: the action, if it was not the one advised
        action = self.action if taken is None else self.policy["actions"].index(taken)
        self.taken, self.mask = [*self.taken, action], mask
        moves = list(zip(*self.policy["transitions"][action], strict=True))
        guesses = [[dot(past, move) for move in moves] for past in (self.belief, self.policy["typical"])]
        return self.choose(guesses, action, readings)

    def choose(self, guesses, action, readings):
        weights = guesses
        for factor in self.policy["factors"]:
            own = factor["sensors"]
            shown = column([self.policy["sensors"][j] for j in own], [readings[j] for j in own])
            likelihood = factor["likelihood"][action][shown]
            weights = [[x * y for x, y in zip(row, likelihood, strict=True)] for row in weights]
        row = next(row for row in [*weights, *guesses, self.policy["typical"]] if sum(row) > 0)
        self.belief = [x / sum(row) for x in row]
        allowed, now = self.allowed(readings), len(self.taken)
        plans = [
            plan
            for plan in self.policy["plans"]
            if plan["action"] in allowed and plan.get("step", now) == now
        ]
        self.action = max(plans, key=lambda plan: dot(plan["values"], self.belief))["action"]
        return self.policy["actions"][self.action]

    def allowed(self, readings, *more):
        shield = self.policy.get("shield", {"barred": [], "deadline": None})
        parts = zip(shield["barred"], self.policy["sensors"], readings)
        rows = [table[column([sensor], [reading])] for table, sensor, reading in parts] + list(more)
        actions = [
            action for action in range(len(self.policy["actions"])) if not self.mask or self.mask[action]
        ]
        bars = {action: sum(row[action] for row in rows) for action in actions}
        due = shield["deadline"]
        waited = due and len(self.taken) >= due["steps"] and due["action"] not in self.taken[-due["steps"] :]
        if waited and due["action"] in bars:
            return [due["action"]]
        return [action for action, count in bars.items() if count == min(bars.values()) < 1024]


class CodebookTracker(Tracker):
    """For tracker.json, where it has a `codebook`."""

    def __init__(self, policy):
        self.book, self.sensors = policy["codebook"], policy["sensors"]
        super().__init__(policy | self.book["coded"])

    def choose(self, guesses, action, readings):
        gauges, symbols = self.book["gauges"], self.policy["sensors"][0]["readings"]
        now = [self.scaled(gauge, readings[gauge["sensor"]]) for gauge in gauges]
        new = action in (-1, *self.policy.get("renewal", ()))
        before, self.last, symbol = [None] * len(now) if new else self.last, now, None
        if any(value is not None for value in now):
            logs = self.evidence(before + now)
            symbol = max(zip(logs, self.book["shares"], symbols), key=lambda c: c[0] + log(c[1]))[2]
            fits = [dot(row, [exp(x - max(logs)) for x in logs]) for row in self.book["shown"][action]]
            guesses = [[x * y for x, y in zip(row, fits)] for row in guesses]
        others = [own for j, own in enumerate(readings) if all(gauge["sensor"] != j for gauge in gauges)]
        return super().choose(guesses, action, [symbol, *others])

    def scaled(self, gauge, reading):
        if missing(reading, self.sensors[gauge["sensor"]].get("limits")):
            return None
        bent = asinh(float(reading) / gauge["knee"]) if gauge["knee"] else float(reading)
        value = (bent - gauge["centre"]) * gauge["gain"]
        return None if missing(value, gauge["limits"]) else value

    def evidence(self, values):  # each symbol's log-likelihood, conditioning on one value at a time
        spread, means = self.book["covariance"], [[0] * len(own) + own for own in self.book["means"]]
        logs = [0] * len(means)
        for i, value in enumerate(values):
            if value is not None:
                slopes = [x / spread[i][i] for x in spread[i]]
                logs = [x - (value - own[i]) ** 2 / spread[i][i] / 2 for x, own in zip(logs, means)]
                means = [[x + y * (value - own[i]) for x, y in zip(own, slopes)] for own in means]
                spread = [[x - y * row[i] for x, y in zip(row, slopes)] for row in spread]
        return logs


def times(row, matrix):
    return [dot(row, own) for own in zip(*matrix, strict=True)]


class Critic(Tracker):
    """For critic.json."""

    def begin(self, readings, mask=None):
        self.taken, self.mask, self.state, self.last = [], mask, None, {}
        return self.choose(-1, readings)

    def step(self, readings, taken=None, mask=None):
        action = self.action if taken is None else self.policy["actions"].index(taken)
        self.taken, self.mask = [*self.taken, action], mask
        return self.choose(action, readings)

    def choose(self, action, readings):
        sensors = self.policy["sensors"]
        seen = [
            (column([own], [y]) + 1) % (len(own["readings"]) + 1) - 1 for own, y in zip(sensors, readings)
        ]
        if self.policy.get("chance"):
            self.state, values = (self.state or 1) + sum(index + 1 for index in seen), []
            for _ in self.policy["actions"]:
                self.state = self.state * 48271 % (2**31 - 1)
                values.append(self.state)
            barred = [0] * len(values)
        elif table := self.policy.get("table"):
            row = next(
                (row for row in table[:-1] if row["readings"] == seen[: len(row["readings"])]), table[-1]
            )
            values, barred = row["values"], row["barred"]
        else:
            values, barred = self.advance(self.features(action, seen, readings))
        self.action = max(self.allowed(readings, barred), key=values.__getitem__)
        return self.policy["actions"][self.action]

    def features(self, action, seen, readings):
        policy, sensors = self.policy, self.policy["sensors"]
        flags = [(action, policy["actions"])] + [(seen[j], sensors[j]["readings"]) for j in policy["words"]]
        x = [float(i == index) for index, names in flags for i in range(-1, len(names))]
        now = {j: float(readings[j]) for j in policy["numbers"] if seen[j] >= 0}
        scales, last, self.last = list(zip(policy["numbers"], policy["scales"])), self.last, now
        x += [(now.get(j, mean) - mean) * gain for j, (mean, gain, _) in scales]
        x += [(now[j] - last[j]) * gain if j in now and j in last else 0 for j, (_, _, gain) in scales]
        return [max(-10, min(10, y)) for y in x] + [float(j not in now) for j, _ in scales]

    def advance(self, x):
        w = self.policy["weights"]
        h = self.state or w["beta"]
        gates, inner = [y + b for y, b in zip(times(x, w["W"]), w["bias"])], times(h, w["U"])
        if "G" in w:
            inner = times(x, [times(inner, core) for core in w["G"]])
        else:
            gates = [y / (1 + abs(y)) for y in gates]
            inner = [y * gate for y, gate in zip(inner, gates)]
        gated = times(inner, w["V"])
        moved = [h[0], *[y + z + h[0] * c for y, z, c in zip(times(h, w["A"]), gated, gates[-len(h) :])][1:]]
        size = sum(map(abs, moved)) / len(moved) or 1
        self.state = [y / size for y in moved]

        def layer(name, inputs):
            return [dot(row, inputs) + b for row, b in zip(w[f"{name}.weight"], w[f"{name}.bias"])]

        hidden = [max(0, y) for y in layer("hidden", self.state + x)]
        habits = layer("clone", hidden)
        return layer("head", hidden)[1:], [exp(y - max(habits)) < self.policy["support"] for y in habits]
