"""From a config file to a plan for each case: settings, data and models."""
