"""Records a cache's traffic, and replays it at other sizes."""
