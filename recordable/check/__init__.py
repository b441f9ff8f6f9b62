"""`recordable check`: run a command, interrupt it, resume it, and compare.

Inside the command's processes, the library calls `hooks`. Those send writes to a `scratch` folder, and send
`events` to the checking process, each save with a `census` of the script's live objects.

The checking process runs the command in `trials`, under a `keeper` that ends all of its processes. From the first
trial it chooses the `interruption`. The `comparison` of the later ones and the `causes` make up the `verdict`.
"""
