"""What operators use: scaling, the planner, the status page and checkups."""
