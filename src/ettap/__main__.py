from ettap.devtools.cli import main

main()
