"""Long measurements, and the wheels and stand-ins that the tests share with them."""
