"""The peer that PEER names, with the garbage collector set as `gatepost serve` sets it."""

import gc
import os

from uvicorn.importer import import_from_string


def app():
    made = import_from_string(os.environ["PEER"])()
    gc.freeze()
    gc.set_threshold(10_000)
    return made
