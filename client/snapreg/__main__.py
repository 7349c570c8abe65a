from snapreg.cli import main

main(prog_name="snapreg")
