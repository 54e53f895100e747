"""Starting processes and watching over them: launchers, cores, hangs and failures."""
