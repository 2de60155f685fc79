mod complex;
#[test]
#[ignore]
fn boot() { complex::running(); }
