"""The judge of accuracy, which the command and the tests share."""
