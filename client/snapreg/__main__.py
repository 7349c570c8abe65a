from snapreg._cli import main

main(prog_name="snapreg")
