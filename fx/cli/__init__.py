"""The `fx` command. Each subcommand is a module that reads, calls the library and writes."""
