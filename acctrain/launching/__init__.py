"""This package starts processes and watches over them: launchers, cores, hangs and failures."""
