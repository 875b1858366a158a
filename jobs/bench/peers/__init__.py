"""What llmbatch is timed beside. Each peer runs a Workload and returns its seconds."""
