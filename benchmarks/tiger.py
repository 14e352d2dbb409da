"""The whole command on Tiger, for ten seeds."""

from common import command, conclude, header, row


def main() -> None:
    command("env=tiger")  # fills the cache of kernels
    header("Seed", "Return", "States", "Seconds")
    returns, times = [], []
    for seed in range(10):
        metrics, seconds, _ = command("env=tiger", f"seed={seed}")
        returns.append(metrics["return_mean"])
        times.append(seconds)
        row(seed, f"{returns[-1]:.2f} ± {metrics['return_stderr']:.2f}", metrics["states"], f"{seconds:.1f}")
    conclude({"every return at least 19.0": min(returns) >= 19, "every run under 20 s": max(times) < 20})


if __name__ == "__main__":
    main()
