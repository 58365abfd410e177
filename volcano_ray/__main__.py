from volcano_ray.cli import main

main()
