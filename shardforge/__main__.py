from shardforge.cli import main

main(prog_name="shardforge")
