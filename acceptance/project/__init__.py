"""What a project needs around its runs: a first config and workflow, and a job matrix."""
