"""What an application can turn on. Each feature is a folder, and joins the engine through `engine/stages.py`."""
