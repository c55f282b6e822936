"""Plants faults in real wheels, and reports which check catches each."""
