"""The other tools. Each runner is a module with

- `MODELS`: the models that it trains;
- `STARTS`: the settings from which tuning sets out;
- `validation_curve(case, setting)`: the loss after each epoch, until its early stopping;
- `measure(case, trial)`: its `Figures`.

Both functions import the tool themselves, and are meant for `in_fresh_process`.
"""

from benchmarks.peers import libffm, xlearn

PEERS = {"xLearn": xlearn, "libffm": libffm}
