"""Turns values, code and input files into a key, and records what a build then reads.

Before a build, start at `making`:
    walk, values         follow code, and spell out each value that it reaches
    bytecode, anatomy    take functions and objects apart for them
    known_types          libraries' types that need a rule of their own
    libraries            tell installed libraries from the user's code
    generators, twister  seeded random generators, with `at_import`
    mentions, sources    find input files; `files` and `contents` digest them
    keys                 the result

During a build, start at `reads`:
    watching, probes     catch Python's file operations, and find whose build each is
    handlers, looking    decide what each one has read; `log` keeps that, less `not_inputs`
    commands, objects    do that for subprocesses, and for stores of objects
    workers, pools       follow a build into other processes and threads
    loaders, hf_cache    keep caches from hiding a read
"""
