"""The subcommands that take more than one call, each in a module of its own."""
