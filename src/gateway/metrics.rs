//! Each process records its own metrics. Workers send theirs to the gateway, which serves them all.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use metrics::{counter, gauge};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use plane::Dispatcher;

pub fn install(replica: Option<&str>) -> Result<PrometheusHandle> {
    let seconds = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
    let builder = PrometheusBuilder::new().set_buckets(&[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0])?;
    let builder = builder.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &seconds)?;
    Ok(replica
        .into_iter()
        .fold(builder, |builder, replica| builder.add_global_label("replica", replica))
        .install_recorder()?)
}

pub fn observe(dispatcher: &Dispatcher, stages: &[String]) {
    gauge!("omnistage_open_requests").set(dispatcher.open_requests() as f64);
    gauge!("omnistage_unread_bytes").set(dispatcher.inbox_bytes() as f64);
    for stage in stages {
        let (labels, replicas) = ([("stage", stage.clone())], dispatcher.replicas());
        let loads: Vec<_> =
            replicas.filter(|replica| replica.hello.stage == *stage).map(|replica| replica.load).collect();
        gauge!("omnistage_replicas", &labels).set(loads.iter().filter(|load| !load.draining).count() as f64);
        gauge!("omnistage_stage_load", &labels).set(loads.iter().map(|load| load.running + load.waiting).sum::<u32>());
        counter!("omnistage_failovers_total", &labels).absolute(dispatcher.failovers.get(stage).copied().unwrap_or(0));
    }
}

/// Prometheus wants each family in one piece. Stages that share a process send the same series, which count once.
pub fn merge(pages: impl Iterator<Item = String>) -> String {
    let (mut families, mut series) = (BTreeMap::<String, String>::new(), HashSet::new());
    for page in pages {
        let mut family = "";
        for line in page.lines() {
            if line.starts_with("# TYPE") {
                family = line;
            } else if line.rsplit_once(' ').is_some_and(|(name, _)| series.insert(name.to_owned())) {
                families.entry(family.into()).or_default().extend([line, "\n"]);
            }
        }
    }
    families.into_iter().map(|(family, lines)| format!("{family}\n{lines}")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn pages_merge_by_family_with_each_series_once() {
        let pages =
            ["# TYPE a gauge\na{r=\"1\"} 1\n\n# TYPE b counter\nb 5\n", "# TYPE a gauge\na{r=\"2\"} 2\na{r=\"1\"} 3\n"];
        assert_eq!(
            super::merge(pages.map(String::from).into_iter()),
            "# TYPE a gauge\na{r=\"1\"} 1\na{r=\"2\"} 2\n# TYPE b counter\nb 5\n"
        );
    }
}
