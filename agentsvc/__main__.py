from agentsvc.cli import main

main(prog_name="agentsvc")
