from snapreg_server.cli import main

main(prog_name="snapreg-server")
