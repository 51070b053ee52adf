"""Reading YARN's XML configs."""
