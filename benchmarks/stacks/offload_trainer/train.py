from offload_trainer import main

main()
