from langdit.doctor import main

if __name__ == "__main__":
    main()
