"""These tests run only in the process that ../test_with_test_driver.py starts."""

import os

collect_ignore_glob = ["support"] if "SERVECORE_TEST_DRIVER" in os.environ else ["*"]
