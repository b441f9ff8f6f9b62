"""Configs: resolved HOCON trees as JSON, and config files of any format as they were written."""

from recordable.hocon.files import Bundle, bundle, parse, parse_stored
from recordable.hocon.tree import dump_tree, fill_tree, load_tree

__all__ = ["Bundle", "bundle", "dump_tree", "fill_tree", "load_tree", "parse", "parse_stored"]
