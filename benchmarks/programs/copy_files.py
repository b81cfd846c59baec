"""The floor for moving bytes: copy_files SOURCE FOLDER"""

import shutil
import sys

if __name__ == "__main__":
    shutil.copytree(*sys.argv[1:])
