"""`recordable check`: run a command, interrupt it, resume it, and compare.

Inside the command's processes, the library calls `hooks`. Those send writes to a `scratch` folder, and send
`events` to the checking process, each save with a `census` of the script's live objects. The checking process
starts and ends the command in `processes`, decides when to in `trials`, and reaches its `verdict` with `causes`.
"""
