"""The types of Python itself, and any object that is built of them."""

from recordable.codecs.python import (
    binary,
    callables,
    containers,
    custom_save,
    generators,
    hints,
    objects,
    pickled,
    registered,
    scalars,
    stateful,
)
