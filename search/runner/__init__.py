"""Where jobs run: Ray Tune on a local or a joined cluster, or this process."""
