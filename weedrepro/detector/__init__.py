"""Training and inference of YOLO11 detectors. No other package imports ultralytics."""

import os

from platformdirs import user_cache_path

# Ultralytics reads these on import. They disable telemetry and automatic installs, and keep its settings file apart
# from the user's.
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_VERBOSE="false",
    YOLO_CONFIG_DIR=str(user_cache_path("weedrepro", ensure_exists=True)),
)
