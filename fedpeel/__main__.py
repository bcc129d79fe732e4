from fedpeel.cli import main

main()
