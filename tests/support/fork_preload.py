"""The fork server's import of the training code, which is as fast as the command line's."""

from importlib import import_module

from fx.cli.startup import defer_torchmetrics

defer_torchmetrics()
import_module("fx.runs.job")
