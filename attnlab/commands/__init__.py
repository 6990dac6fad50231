"""The commands. `flags` declares what each takes, and each has a module with a function `run`.

`main` imports a command's module only after its flags are parsed. So `--help` and a mistake in a
flag are answered at once, without waiting for JAX.
"""
