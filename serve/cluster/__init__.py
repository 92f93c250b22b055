"""Workers as processes: starting them, joining them into replicas, and restarting them."""
