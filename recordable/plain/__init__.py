"""`load(plain=True)`: restate stored nodes as nodes of tensors and plain values, which name no stored class.

`forms` says what one node becomes, with the help of `weights`, `folders` and `configs`. The `tree` applies that to
all that a node holds, and has the ordinary decoder build the result. `steps` says where a path can lead.
"""
