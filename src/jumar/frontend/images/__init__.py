"""From the images in a request to the patches that a vision tower reads."""
