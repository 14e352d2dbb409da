"""Learn a policy: `python train.py env=tiger`. Installed, the same command is `torchwfa`."""

from torchwfa.cli import main

if __name__ == "__main__":
    main()
