use proptest::prelude::*;

use super::{allocation, conf, gres, hostlist};
use crate::policy::fixtures::seeded;

const TEXT: &str = concat!(
    r#"([0-9]{1,2}|[-,=#"\\\[\]() \n/:]|"#,
    r"JobId=7 |Nodes=n| GRES=|gpu|shard|IDX:|Gres Name=gpu |File=|Count=|.){0,14}"
);

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..seeded() })]

    #[test]
    fn no_text_from_slurm_makes_a_parser_panic(text in TEXT) {
        let conf = conf::tests::conf(&text, "");
        prop_assert!(conf.lines_with("File").count() <= text.lines().count());
        let names = hostlist::expand(&text).unwrap_or_default();
        prop_assert!(names.iter().all(|name| !name.is_empty()));
        prop_assert!(gres::Listing::parse(&text).is_ok() || text.contains("Gres Name="));
        prop_assert!(allocation::parse(&text, "7", "n").is_err() || text.contains("Nodes=n"));
    }
}
