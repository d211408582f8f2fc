"""From camera frames to answers. What comes before and after a model is compiled with it, and runs on the GPU."""

from .findings import Category, Detection, Result
from .task import Task, load
from .video import read_video, write_video

__all__ = ["Category", "Detection", "Result", "Task", "load", "read_video", "write_video"]
