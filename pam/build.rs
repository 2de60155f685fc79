fn main() {
    // Rust's runtime may register a thread-local destructor, which must still be there to be
    // called after pam_end has unloaded the module.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
