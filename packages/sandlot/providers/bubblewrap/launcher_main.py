"""The script that starts the launcher. It loads `launch` alone, since sandlot is slow to import."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    __import__("launch.server").server.main()
