"""`python -m rikugan`"""

from rikugan.cli import main

main()
