"""Learning tasks from folders of images, in torch."""
