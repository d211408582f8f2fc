"""The parts of ray_folder.py."""
