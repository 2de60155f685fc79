fn main() -> std::process::ExitCode {
    gpu_gate::main()
}
