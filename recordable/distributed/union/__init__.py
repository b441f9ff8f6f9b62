"""Rank 0's part in a save: make one tree of the ranks' trees, by path.

It works on the records as they were encoded, before they are written. `unite` finds the nodes that stand in the
same place, and adds to the first rank's what only later ranks have. `relink` then makes records of the result.
"""
