package genstate

import (
	"encoding/base32"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const (
	account = "123456789012"
	region  = "eu-west-1"

	resourcesPerModule = 8
)

var (
	services = []string{"api", "auth", "billing", "cache", "edge", "events", "ingest", "ledger", "mail", "media", "orders", "search", "web", "worker"}
	actions  = []string{
		"dynamodb:PutItem", "dynamodb:Query", "kms:Decrypt", "kms:GenerateDataKey", "logs:PutLogEvents", "s3:GetObject",
		"s3:ListBucket", "s3:PutObject", "sqs:ReceiveMessage", "sqs:SendMessage", "ssm:GetParameter",
	}
	ports = []int{22, 80, 443, 5432, 6379}
)

// A module holds what its resources have in common.
type module struct{ stage, service, ami, group, subnet, vpc string }

// An instance is one copy of a resource. Its tags are the JSON members that every kind has.
type instance struct {
	module
	name, tags string
}

type kind struct {
	name string
	// percent is the kind's share of all resources.
	percent    int
	sensitive  string
	attributes func(source, instance) string
}

var kinds = []kind{
	{"aws_instance", 22, "", server},
	{"aws_security_group", 22, "", securityGroup},
	{"aws_iam_role", 22, "", role},
	{"aws_s3_bucket", 15, "", bucket},
	{"aws_ssm_parameter", 15, "value", parameter},
	{"aws_acm_certificate", 4, "private_key", certificate},
}

func (g source) kind() kind {
	i := 0
	for roll := g.IntN(100); roll >= kinds[i].percent; i++ {
		roll -= kinds[i].percent
	}
	return kinds[i]
}

// resources yields resources without end, as compact JSON that is valid until the next.
func (g source) resources(yield func([]byte) bool) {
	var text []byte
	for number := 0; ; number++ {
		m := module{pick(g, "dev", "staging", "prod"), pick(g, services...), g.id("ami"), g.id("sg"), g.id("subnet"), g.id("vpc")}
		for slot := range resourcesPerModule {
			k := g.kind()
			text = fmt.Appendf(text[:0], `{"module":"module.%s_%d","mode":"managed","type":"%s","name":"%s_%d",`+
				`"provider":"provider[\"registry.terraform.io/hashicorp/aws\"]","instances":[`,
				m.service, number, k.name, pick(g, services...), slot)
			for index := range pick(g, 1, 1, 1, 2, 3) {
				text = append(g.appendInstance(text, k, m, index), ',')
			}
			if text = append(text[:len(text)-1], "]}"...); !yield(text) {
				return
			}
		}
	}
}

func (g source) appendInstance(text []byte, k kind, m module, index int) []byte {
	name := fmt.Sprintf("%s-%s-%08x", m.stage, m.service, g.Uint32())
	tags := `"Environment":"` + m.stage + `","Name":"` + name + `","Service":"` + m.service + `"`
	attributes := k.attributes(g, instance{m, name, `"tags":{` + tags + `},"tags_all":{` + tags + `,"Terraform":"true"}`})
	sensitive := ""
	if k.sensitive != "" {
		sensitive = `[{"type":"get_attr","value":"` + k.sensitive + `"}]`
	}
	// The provider SDK keeps a resource's timeouts under this fixed key.
	private := fmt.Appendf(nil, `{"e2bfb730-ecaa-11e6-8f88-34363bc7c4c0":{"create":%d000000000},"schema_version":"1"}`, pick(g, 300, 600, 1200))
	return fmt.Appendf(text, `{"index_key":%d,"schema_version":0,"attributes":{%s},"sensitive_attributes":[%s],"private":"%s","dependencies":["aws_vpc.main"]}`,
		index, attributes, sensitive, base64.StdEncoding.EncodeToString(private))
}

func arn(service, path string) string {
	return "arn:aws:" + service + ":" + region + ":" + account + ":" + path
}

func server(g source, in instance) string {
	id, ip := g.id("i"), fmt.Sprintf("10.%d.%d.%d", g.IntN(4), g.IntN(256), g.IntN(256))
	return fmt.Sprintf(`"ami":"%s","arn":"%s","availability_zone":"%s","iam_instance_profile":"%s","id":"%s","instance_state":"running",`+
		`"instance_type":"%s","metadata_options":[{"http_endpoint":"enabled","http_tokens":"required"}],"monitoring":true,`+
		`"private_dns":"ip-%s.`+region+`.compute.internal","private_ip":"%s","region":"`+region+`",`+
		`"root_block_device":[{"delete_on_termination":true,"device_name":"/dev/xvda","encrypted":true,"iops":3000,"volume_id":"%s","volume_size":50,"volume_type":"gp3"}],`+
		`"source_dest_check":true,"subnet_id":"%s",%s,"timeouts":null,"vpc_security_group_ids":["%s"]`,
		in.ami, arn("ec2", "instance/"+id), region+pick(g, "a", "b", "c"), in.name, id, pick(g, "t3.small", "m6i.large", "c7g.xlarge"),
		strings.ReplaceAll(ip, ".", "-"), ip, g.id("vol"), in.subnet, in.tags, in.group)
}

func securityGroup(g source, in instance) string {
	var rules []string
	for _, i := range g.Perm(len(ports))[:1+g.IntN(4)] {
		rules = append(rules, fmt.Sprintf(`{"cidr_blocks":["10.%d.0.0/16"],"description":"","from_port":%d,"ipv6_cidr_blocks":[],`+
			`"prefix_list_ids":[],"protocol":"tcp","security_groups":[],"self":false,"to_port":%[2]d}`, g.IntN(16), ports[i]))
	}
	id := g.id("sg")
	return fmt.Sprintf(`"arn":"%s","description":"Managed by Terraform","egress":[],"id":"%s","ingress":[%s],"name":"%s",`+
		`"owner_id":"`+account+`","region":"`+region+`",%s,"vpc_id":"%s"`,
		arn("ec2", "security-group/"+id), id, strings.Join(rules, ","), in.name, in.tags, in.vpc)
}

func role(g source, in instance) string {
	const trust = `{"Statement":[{"Action":"sts:AssumeRole","Effect":"Allow","Principal":{"Service":"ec2.amazonaws.com"}}],"Version":"2012-10-17"}`
	return fmt.Sprintf(`"arn":"arn:aws:iam::`+account+`:role/%[1]s","assume_role_policy":%[2]q,"id":"%[1]s","inline_policy":[{"name":"main","policy":%[3]q}],`+
		`"max_session_duration":3600,"name":"%[1]s","path":"/","permissions_boundary":"","region":"`+region+`",%[4]s,"unique_id":"AROA%[5]s"`,
		in.name, trust, policy(g, in.name), in.tags, base32.StdEncoding.EncodeToString(g.bytes(10)))
}

func bucket(g source, in instance) string {
	return fmt.Sprintf(`"arn":"arn:aws:s3:::%[1]s","bucket":"%[1]s","bucket_domain_name":"%[1]s.s3.amazonaws.com","cors_rule":[],"force_destroy":false,`+
		`"id":"%[1]s","lifecycle_rule":[],"policy":%[2]q,"region":"`+region+`","request_payer":"BucketOwner",%[3]s,"versioning":[{"enabled":true,"mfa_delete":false}]`,
		in.name, policy(g, in.name), in.tags)
}

func parameter(g source, in instance) string {
	return fmt.Sprintf(`"arn":"%[2]s","data_type":"text","id":"/%[1]s","key_id":"alias/aws/ssm","name":"/%[1]s","region":"`+region+`",%[3]s,`+
		`"tier":"Standard","type":"SecureString","value":"%[4]s"`,
		in.name, arn("ssm", "parameter/"+in.name), in.tags, g.base64(24))
}

func certificate(g source, in instance) string {
	block := func(label string, size int) []byte {
		return pem.EncodeToMemory(&pem.Block{Type: label, Bytes: g.bytes(size)})
	}
	return fmt.Sprintf(`"arn":"%[1]s","certificate_body":%[2]q,"domain_name":"%[3]s.example.com","id":"%[1]s","private_key":%[4]q,`+
		`"region":"`+region+`","status":"ISSUED",%[5]s,"type":"IMPORTED"`,
		arn("acm", "certificate/"+g.uuid()), block("CERTIFICATE", 800), in.name, block("RSA PRIVATE KEY", 1190), in.tags)
}

func policy(g source, name string) string {
	var statements []string
	for range 1 + g.IntN(3) {
		var allowed []string
		for _, i := range g.Perm(len(actions))[:1+g.IntN(4)] {
			allowed = append(allowed, strconv.Quote(actions[i]))
		}
		slices.Sort(allowed)
		statements = append(statements, fmt.Sprintf(`{"Action":[%s],"Effect":"Allow","Resource":["arn:aws:s3:::%s/*","%s"]}`,
			strings.Join(allowed, ","), name, arn("sqs", name)))
	}
	return `{"Statement":[` + strings.Join(statements, ",") + `],"Version":"2012-10-17"}`
}
